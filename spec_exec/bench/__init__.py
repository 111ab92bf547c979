"""The parts of `spec-exec bench`. They are not a public interface.

A `Session` sends one `Workload` to several `Contender`s, which take turns in a `race`. Each contender's turns are
reduced to a `Summary`, and the `Report` shows the summaries as tables or as JSON.
"""
