"""Ai2's decon at its defaults, on two threads. It reports its matches, and writes no clean copy."""

import sys

import decon

if __name__ == "__main__":
    corpus, evals, reports = sys.argv[1:]
    decon.detect(decon.Config(training_dir=corpus, evals_dir=evals, report_output_dir=reports, worker_threads=2))
