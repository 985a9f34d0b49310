"""From a report to passed, failed or not checked: the decision, the policy and the baseline."""
