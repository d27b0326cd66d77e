"""Cutting datasets into samples, and putting those in order.

`samples` is what a trainer reads. `order` shuffles one dataset, `blending` interleaves several, and
`builder` puts the two together. `positions` and `mixing` carry a run's place in its training data
across resumes, even if the data changes.
"""
