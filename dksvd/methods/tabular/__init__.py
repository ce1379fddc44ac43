"""Logistic regression and boosted trees, which suit tables of measurements and categories."""
