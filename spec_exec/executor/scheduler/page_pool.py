"""The KV pages: who holds each, and which full ones the prefix cache can find again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict

from spec_exec.arithmetic import ceil_div
from spec_exec.executor.requests.allocation import Allocation
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler.snapshot_pool import SnapshotPool
from spec_exec.executor.scheduler.window_pool import WindowPool


class PagePool:
    """The bookkeeping of all pages. A page is held by running requests, or idle in the prefix cache, or empty.

    A page has the target's KV and the drafter's. Once it is published to the prefix cache, the target's half is never
    written again. The drafter's half may be missing, if the request that filled the page was not drafting; whoever
    drafts over it later fills that in.

    Some targets need more than pages to go on from a prefix: the `windows` of their window layers, or `snapshots` of
    their recurrent ones.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        reuse: bool,
        lookahead: int = 0,
        windows: WindowPool | None = None,
        snapshots: SnapshotPool | None = None,
    ) -> None:
        self.windows = windows
        self.snapshots = snapshots
        self.num_pages = num_pages
        self.page_size = page_size
        self._reuse = reuse
        self._lookahead = lookahead  # tokens after a page that its drafter KV depends on

        self._empty = list(reversed(range(num_pages)))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * num_pages  # how many requests hold each page
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._with_draft_kv: set[int] = set()

        # Totals, for the statistics.
        self.num_allocated = 0
        self.num_reused = 0
        self.num_missed = 0

    @property
    def num_free(self) -> int:
        """The number of pages that can be allocated, which includes the idle ones."""
        return len(self._empty) + len(self._idle)

    @property
    def hit_rate(self) -> float:
        """The share of all prompt pages so far that were found in the prefix cache."""
        return self.num_reused / (self.num_reused + self.num_missed or 1)

    def pages_for(self, num_tokens: int) -> int:
        """Returns the number of pages that hold so many tokens."""
        return ceil_div(num_tokens, self.page_size)

    def max_prefix(self, request: Request) -> int:
        """Returns the most pages that a request could find cached. Its last token is left out, to yield logits."""
        return self._num_keyed_pages(request, len(request.tokens) - 1)

    def find_prefix(self, request: Request) -> list[int]:
        """Returns the cached pages that start the request's tokens."""
        pages = []
        for index in range(self.max_prefix(request)):
            page = self._page_by_key.get(self._key(request, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def resumable_part(self, request: Request, prefix: list[int]) -> list[int]:
        """Returns the longest start of a cached prefix at whose end every layer can go on."""
        conditions = []
        if self.windows is not None:
            conditions.append(self.windows.resumable(prefix))
        if self.snapshots is not None:
            conditions.append(self.snapshots.resumable(request, len(prefix)))
        lengths = range(len(prefix), -1, -1)
        return prefix[: next(length for length in lengths if all(holds[length] for holds in conditions))]

    def num_idle(self, pages: list[int]) -> int:
        """Returns how many of these pages are idle, and so count as free."""
        return len([page for page in pages if page in self._idle])

    def num_with_draft_kv(self, pages: list[int]) -> int:
        """Returns how many of the leading pages hold valid drafter KV."""
        for index, page in enumerate(pages):
            if page not in self._with_draft_kv:
                return index
        return len(pages)

    def hold_prefix(self, request: Request, pages: list[int]) -> None:
        """Makes the request a holder of the pages that `find_prefix` returned."""
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        self.num_reused += len(pages)
        self.num_missed += self.pages_for(len(request.tokens)) - len(pages)

    def allocate(self, count: int) -> list[int]:
        """Returns `count` pages for one holder. When no empty ones are left, it evicts idle ones."""
        pages = [self._take_page() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
            self._with_draft_kv.discard(page)
        self.num_allocated += len(pages)
        return pages

    def publish(self, allocation: Allocation) -> None:
        """Offers the prefix cache the pages that a request has filled since the last call."""
        request = allocation.request
        num_full = self._num_keyed_pages(request, allocation.num_cached)
        for index in range(allocation.num_pages_published, num_full):
            key = self._key(request, index)
            earlier = self._page_by_key.get(key)  # another request may have got there first
            page = allocation.pages[index]
            if earlier is not None and self._is_more_complete(page, earlier):
                self._withdraw(earlier)
            if key not in self._page_by_key:
                self._page_by_key[key] = page
                self._key_by_page[page] = key
        allocation.num_pages_published = num_full

        num_with_draft_kv = min(num_full, allocation.num_draft_cached // self.page_size)
        self._with_draft_kv.update(allocation.pages[allocation.num_draft_pages_published : num_with_draft_kv])
        allocation.num_draft_pages_published = num_with_draft_kv

    def release(self, pages: list[int]) -> None:
        """Takes one holder off each page. A published page that has none left stays in the prefix cache."""
        for page in reversed(pages):  # a prefix's end is evicted first, since its start is still of use alone
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                self._discard(page)

    def _is_more_complete(self, page: int, other: int) -> bool:
        """Returns whether a page still has its part in the window layers, and another with the same tokens has not."""
        windows = self.windows
        return windows is not None and windows.has_window_page(page) and not windows.has_window_page(other)

    def _take_page(self) -> int:
        if not self._empty:
            self._withdraw(next(iter(self._idle)))
        return self._empty.pop()

    def _withdraw(self, page: int) -> None:
        """Takes a page out of the prefix cache."""
        del self._page_by_key[self._key_by_page.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._discard(page)

    def _discard(self, page: int) -> None:
        self._empty.append(page)
        if self.windows is not None:
            self.windows.forget(page)

    def _num_keyed_pages(self, request: Request, num_positions: int) -> int:
        """Returns how many pages the first `num_positions` fill, counting only those whose look-ahead is known."""
        if not self._reuse:
            return 0
        num_known = min(num_positions, len(request.tokens) - self._lookahead)
        return max(0, num_known) // self.page_size

    def _key(self, request: Request, index: int) -> bytes:
        """Returns a page's key: a hash of the request's salt, and of every token that the page's KV depends on."""
        keys = request.page_keys
        while len(keys) <= index:
            start = len(keys) * self.page_size
            parent = keys[-1] if keys else hashlib.sha256(ascii(request.cache_salt).encode()).digest()
            tokens = array("q", request.tokens[start : start + self.page_size + self._lookahead])
            keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return keys[index]
