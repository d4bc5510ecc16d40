"""What a user can see of a policy's training."""

import re

from reweigh.evaluation import evaluate


def first_fresh_row(policy, log):
    """How many of the log's first rows `evaluate` refuses as the policy's training."""
    try:
        evaluate(policy, log, method="ips")
    except ValueError as error:
        if not (refused := re.search(r"first ([\d,]+) of the [\d,]+ rows overlap", str(error))):
            raise
        return int(refused[1].replace(",", ""))
    return 0
