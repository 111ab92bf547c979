"""The parts of `spec-exec bench`. They are not a public interface."""
