"""The step time that `megasel plan` predicts for this machine, beside real CPU ranks'.

python -m benchmarks.step_time      two ranks, about 6 minutes
"""

from collections import defaultdict
from statistics import median

from benchmarks.harness import markdown, plan, train

MODEL = (
    "--mock-data --vocab-size 2048 --num-layers 4 --hidden-size 256 --num-attention-heads 8 "
    "--seq-length 256 --micro-batch-size 2 --global-batch-size 16 --distributed-backend gloo "
    "--train-iters 10 --eval-iters 0 --log-interval 1 --lr 1e-4"
)
WARM_UP_ITERATIONS = 2
ROUNDS = 3
TP = "--tensor-model-parallel-size"
PP = "--pipeline-model-parallel-size"


def compare(ranks: int, layouts: dict[str, str]) -> str:
    """Compare each prediction with the run that follows it, since a machine's speed drifts."""
    seconds = defaultdict(list)
    errors = defaultdict(list)
    for _ in range(ROUNDS):
        for name, layout in layouts.items():
            predicted = plan(f"{MODEL} {layout}", ranks)["step_seconds"]
            metrics = train(f"{MODEL} {layout}", ranks)[WARM_UP_ITERATIONS:]
            measured = median(row["step_seconds"] for row in metrics)
            seconds[name].append(measured)
            errors[name].append(predicted / measured - 1)
    rows = [["Layout", "Measured (s)", "Error of the prediction: median", "Each round"]]
    for name in layouts:
        each_round = ", ".join(f"{error:+.0%}" for error in errors[name])
        medians = f"{median(seconds[name]):.2f}", f"{median(errors[name]):+.1%}"
        rows.append([name, *medians, each_round])
    return markdown(rows)


if __name__ == "__main__":
    print(compare(2, {"TP 2": f"{TP} 2", "PP 2": f"{PP} 2", "DP 2": ""}))
