"""The learning methods. Importing a method's module is what makes it known."""

from dksvd.methods import auto  # noqa: F401
from dksvd.methods.dictionary import dksvd, ksvd, refined  # noqa: F401
from dksvd.methods.method import METHODS, AnyMethod, Demand, Method, job_fields, make_job
from dksvd.methods.tabular import logistic, trees  # noqa: F401

__all__ = ["METHODS", "AnyMethod", "Demand", "Method", "job_fields", "make_job"]
