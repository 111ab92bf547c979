"""`WindowPool`: the pages of the window layers, which a request gives back once its window has moved past them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from spec_exec.executor.requests.allocation import Allocation


class WindowPool:
    """The bookkeeping of a smaller pool, whose pages are lent to those of the `PagePool`.

    Below, a *page* is always one of the `PagePool`'s, and a *window page* one of this pool's. A page keeps its window
    page while some request's window covers it. After that it is idle: it stays there for the prefix cache, until
    another page needs it.

    Each running request has a reservation that is enough for it to decode, so that nobody is ever preempted for want
    of window pages. Chunks of prompts borrow what is not reserved, for one step.
    """

    def __init__(self, num_pages: int, page_size: int, *, window: int, pages_per_request: int) -> None:
        self.num_pages = num_pages
        self._page_size = page_size
        self._window = window
        self._pages_per_request = pages_per_request

        self._empty = list(reversed(range(num_pages)))
        self._lent: dict[int, int] = {}  # the window page of each page that has one
        self._idle: OrderedDict[int, None] = OrderedDict()  # of those pages, least recently used first
        self._holders = Counter[int]()
        self._newly_lent: dict[int, int] = {}

        self._held: dict[Allocation, range] = {}  # indices into each running request's pages
        self._reservations: dict[Allocation, int] = {}
        self._num_unreserved = num_pages
        self._num_borrowed = 0

    @property
    def num_held(self) -> int:
        """The number of window pages that running requests hold."""
        return len(self._lent) - len(self._idle)

    def has_window_page(self, page: int) -> bool:
        return page in self._lent

    def resumable(self, prefix: Sequence[int]) -> list[bool]:
        """Returns, for each number of a prefix's pages from 0 on, whether the window at their end is still there."""
        flags = [True]
        first_present = 0  # of the run of pages with window pages that ends here
        for index, page in enumerate(prefix):
            if page not in self._lent:
                first_present = index + 1
            flags.append(first_present <= self._first_seen((index + 1) * self._page_size))
        return flags

    def can_admit(self, max_pages: int) -> bool:
        """Returns whether there is room for the reservation of a request that may grow to so many pages."""
        return min(max_pages, self._pages_per_request) <= self._num_unreserved - self._num_borrowed

    def admit(self, allocation: Allocation, max_pages: int) -> None:
        """Makes a new request's reservation, and holds the window at the end of its cached prefix."""
        self._reservations[allocation] = min(max_pages, self._pages_per_request)
        self._num_unreserved -= self._reservations[allocation]
        first = self._first_seen(allocation.num_cached)
        self._held[allocation] = range(first, first)
        self.extend(allocation, allocation.num_cached // self._page_size)

    def begin_step(self, starts: dict[Allocation, int]) -> None:
        """Takes back what no row from each request's start on can see. A step in flight runs before any reuse."""
        self._num_borrowed = 0
        for allocation, start in starts.items():
            held = self._held[allocation]
            first = min(max(held.start, self._first_seen(start)), held.stop)
            self._let_go(allocation.pages[held.start : first])
            self._held[allocation] = range(first, held.stop)

    def max_end(self, allocation: Allocation) -> int:
        """Returns up to which of its pages a request could have window pages in this step."""
        num_available = self._reservations[allocation] + self._num_unreserved - self._num_borrowed
        return self._held[allocation].start + num_available

    def extend(self, allocation: Allocation, end: int) -> None:
        """Makes a request hold window pages for its pages up to the index `end`."""
        held = self._held[allocation]
        for page in allocation.pages[held.stop : end]:
            if page not in self._lent:
                self._lent[page] = self._take_window_page()
                self._newly_lent[page] = self._lent[page]
            self._idle.pop(page, None)
            self._holders[page] += 1
        self._held[allocation] = range(held.start, max(held.stop, end))
        self._num_borrowed += max(0, len(self._held[allocation]) - self._reservations[allocation])

    def take_newly_lent(self) -> dict[int, int]:
        """Returns the window page of each page that has got one since the last call."""
        newly_lent = self._newly_lent
        self._newly_lent = {}
        return newly_lent

    def release(self, allocation: Allocation) -> None:
        """Ends a request's reservation, and lets go of its window."""
        held = self._held.pop(allocation)
        self._let_go(allocation.pages[held.start : held.stop])
        self._num_unreserved += self._reservations.pop(allocation)

    def forget(self, page: int) -> None:
        """Takes back the window page of a page whose contents are gone, and which nobody holds."""
        if page in self._lent:
            del self._idle[page]
            self._empty.append(self._lent.pop(page))

    def _first_seen(self, position: int) -> int:
        """Returns the index of the first page that the row at a position can see."""
        return max(0, position + 1 - self._window) // self._page_size

    def _let_go(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None

    def _take_window_page(self) -> int:
        if not self._empty:
            self.forget(next(iter(self._idle)))
        return self._empty.pop()
