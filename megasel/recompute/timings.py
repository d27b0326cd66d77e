import dataclasses


def with_times(graph, seconds):
    return dataclasses.replace(
        graph,
        ops=tuple(dataclasses.replace(op, seconds=seconds[op.name]) for op in graph.ops),
        backward_seconds=sum(seconds.get(f"{op.name} backward", 0.0) for op in graph.ops),
    )
