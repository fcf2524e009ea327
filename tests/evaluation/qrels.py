from ranktrace_evaluation.datasets import load_dataset


def read_qrels(source):
    return load_dataset(qrels=source).judgments
