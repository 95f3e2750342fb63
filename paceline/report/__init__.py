"""Makes report.html, the one file that shows what a run learned. It needs no network.

The Python here chooses what to show, and the modules in `web/` draw it. `web/types.d.ts` describes the JSON that passes
between them.
"""
