"""The live page at `GET /`: a chat, a race against plain decoding, and plots. Its source is in `static/`."""

from spec_exec.serve.page.routes import add_page_routes

__all__ = ["add_page_routes"]
