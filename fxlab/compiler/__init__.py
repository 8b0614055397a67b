"""The compilers that a lab explores: fxlab's own pipeline, captured once and replayed, and other backends."""
