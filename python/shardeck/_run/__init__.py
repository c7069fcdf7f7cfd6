"""Where a run stands, and which pass comes next. `docs/index.md` defines the terms.

A sampler has a `Stream`: its order, its ranks, and a `Cursor` that holds its position. Each
sampler, batch sampler and loader has a `Reader` of that stream, which plans a `Pass` and begins it.
A `Host` is what a framework changes in all that.
"""
