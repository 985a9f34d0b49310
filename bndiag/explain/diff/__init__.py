"""Two models as a diff: weights show which steps correspond, and a transplant confirms each difference."""
