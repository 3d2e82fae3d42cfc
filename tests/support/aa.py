"""An A/A check of arrays."""

from quantab_platform.stats.aa.check import check
from quantab_platform.stats.reduce.arrays import encode


def check_sample(sample, *arguments, **options):
    return check(encode(sample)[0], *arguments, **options)
