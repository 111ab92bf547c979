// A fork-join pool for calls that last microseconds.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace spec_exec {

// Each thread starts on its own contiguous range of the tasks, which keeps its prefetching useful,
// and then takes from the others'. The caller waits for claimed tasks only, so a worker that is
// asleep, or has lost its core to another process, delays nothing that it has not begun.
class ThreadPool {
 public:
  explicit ThreadPool(int size) : ranges_(size) {
    try {
      for (int thread = 1; thread < size; ++thread) workers_.emplace_back([this, thread] { work(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~ThreadPool() { stop(); }

  int size() const { return static_cast<int>(ranges_.size()); }

  // Calls `body(task, thread)` for every task in [0, count). The body must not throw.
  template <class Body> void run(int64_t count, const Body& body) {
    if (count <= 1 || workers_.empty()) {
      for (int64_t task = 0; task < count; ++task) body(task, 0);
      return;
    }
    body_ = &body;
    invoke_ = [](const void* erased, int64_t task, int thread) { (*static_cast<const Body*>(erased))(task, thread); };
    unfinished_.store(count, std::memory_order_relaxed);
    for (int thread = 0; thread < size(); ++thread) {
      TaskRange& range = ranges_[thread];
      range.end = count * (thread + 1) / size();
      range.unclaimed.store(range.end - count * thread / size(), std::memory_order_release);
    }
    generation_.fetch_add(1);
    if (sleepers_.load() > 0) wake_all();
    drain(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) {
      if (spins < kSpinsBeforeYield) relax();
      else std::this_thread::yield();
    }
  }

 private:
  static constexpr int kSpinsBeforeYield = 2000;
  // Long enough to bridge the Python between two forward passes.
  static constexpr std::chrono::microseconds kSpinTime{1500};

  // One thread's tasks. Those from `end - unclaimed` to `end` have not been claimed.
  struct alignas(128) TaskRange {
    std::atomic<int64_t> unclaimed{0};
    int64_t end = 0;
  };

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  // Runs tasks from this thread's own range and then from the others', until none is unclaimed.
  // The job's fields are read only after a claim succeeds, and the job cannot end before its claims do.
  void drain(int thread) {
    int64_t finished = 0;
    for (int i = 0; i < size(); ++i) {
      TaskRange& range = ranges_[(thread + i) % size()];
      while (range.unclaimed.load(std::memory_order_relaxed) > 0) {
        const int64_t left = range.unclaimed.fetch_sub(1, std::memory_order_acquire);
        if (left <= 0) break;
        invoke_(body_, range.end - left, thread);
        ++finished;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void work(int thread) {
    uint64_t seen = 0;
    while (!stopping_.load()) {
      seen = await_job(seen);
      drain(thread);
    }
  }

  // Spins, and then sleeps, until there is a job after generation `seen` or the pool stops. Returns the generation.
  uint64_t await_job(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
        if (const uint64_t generation = generation_.load(); generation != seen) return generation;
        relax();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);

    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1);
    wake_.wait(lock, [&] { return generation_.load() != seen || stopping_.load(); });
    sleepers_.fetch_sub(1);
    return generation_.load();
  }

  void wake_all() {
    { std::lock_guard lock(mutex_); }  // a worker is either before its check or already waiting
    wake_.notify_all();
  }

  void stop() {
    stopping_.store(true);
    wake_all();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  void (*invoke_)(const void*, int64_t, int) = nullptr;
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<uint64_t> generation_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace spec_exec
