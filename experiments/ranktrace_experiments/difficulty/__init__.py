"""Predicting from its text alone whether a query will be hard on a dataset."""

from ranktrace_experiments.difficulty.model import predict_difficulty
from ranktrace_experiments.difficulty.report import Difficulty, difficulty_report, train_difficulty

__all__ = ["Difficulty", "difficulty_report", "predict_difficulty", "train_difficulty"]
