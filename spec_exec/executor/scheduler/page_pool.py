"""Who holds which KV page, and which full pages can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict

from spec_exec.executor.requests.request import Request


class PagePool:
    """A page is held by running requests, or idle in the prefix cache, or empty.

    The target's half of a published page is never written again. Its drafter's half may be missing, if the
    request that filled it was not drafting; whoever drafts over it later fills that in.
    """

    def __init__(self, num_pages: int, page_size: int, *, reuse: bool, lookahead: int = 0) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.num_allocated = self.num_reused = self.num_missed = 0  # totals, for statistics
        self._reuse = reuse
        self._lookahead = lookahead
        self._empty = list(reversed(range(num_pages)))  # a stack, so that memory already touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * num_pages
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._with_draft_kv: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def hit_rate(self) -> float:
        return self.num_reused / (self.num_reused + self.num_missed or 1)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def find_prefix(self, request: Request) -> list[int]:
        """The cached pages that start the request's tokens. Its last token is left out, to yield logits."""
        pages = []
        for index in range(self._num_keyed(request, len(request.tokens) - 1)):
            if (page := self._page_by_key.get(self._key(request, index))) is None:
                break
            pages.append(page)
        return pages

    def num_idle(self, pages: list[int]) -> int:
        """How many of these pages count as free."""
        return sum(page in self._idle for page in pages)

    def num_with_draft_kv(self, pages: list[int]) -> int:
        """How many leading pages hold valid drafter KV."""
        return next((index for index, page in enumerate(pages) if page not in self._with_draft_kv), len(pages))

    def hold_prefix(self, request: Request, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        self.num_reused += len(pages)
        self.num_missed += self.pages_for(len(request.tokens)) - len(pages)

    def allocate(self, count: int) -> list[int]:
        pages = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
            self._with_draft_kv.discard(page)
        self.num_allocated += len(pages)
        return pages

    def publish(self, request: Request) -> None:
        """Offers the pages that the request has filled since the last call."""
        held = request.running
        num_full = self._num_keyed(request, held.num_cached)
        for index in range(held.num_pages_published, num_full):
            key = self._key(request, index)
            page = held.pages[index]
            if self._page_by_key.setdefault(key, page) == page:  # another request may have got there first
                self._key_by_page[page] = key
        num_drafted = min(num_full, held.num_draft_cached // self.page_size)
        self._with_draft_kv.update(held.pages[held.num_draft_pages_published : num_drafted])
        held.num_pages_published = num_full
        held.num_draft_pages_published = num_drafted

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start, which is of use without it
            self._holders[page] -= 1
            if self._holders[page] == 0 and page in self._key_by_page:
                self._idle[page] = None
            elif self._holders[page] == 0:
                self._empty.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_by_key[self._key_by_page.pop(page)]
        return page

    def _num_keyed(self, request: Request, num_positions: int) -> int:
        known = min(num_positions, len(request.tokens) - self._lookahead)
        return max(0, known) // self.page_size if self._reuse else 0

    def _key(self, request: Request, index: int) -> bytes:
        """A hash of the salt and of every token that the page's contents depend on."""
        keys = request.page_keys
        while len(keys) <= index:
            start = len(keys) * self.page_size
            parent = keys[-1] if keys else hashlib.sha256(ascii(request.cache_salt).encode()).digest()
            tokens = array("q", request.tokens[start : start + self.page_size + self._lookahead])
            keys.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return keys[index]
