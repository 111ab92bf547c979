"""A request on the host: how it is checked on its way in, and how its tokens become responses."""
