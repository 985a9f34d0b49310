"""From reports to a verdict: the policy and the baseline."""
