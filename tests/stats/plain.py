"""Slow, direct versions of the reducer's answers and the score test, which share no code with the package."""

import numpy as np


def counted(values, threshold, step):
    return np.clip((threshold - values) / step + 0.5, 0, 1) if step else (values <= threshold) * 1.0


def per_user(users, weights):
    return np.bincount(np.unique(users, return_inverse=True)[1], weights)


def quantile(values, level, step=0.0):
    if not step:
        return np.quantile(values, level, method="inverted_cdf")
    low, high = values.min() - step, values.max() + step
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if counted(values, middle, step).mean() < level - 1e-13 else (low, middle)
    return high


def score_z(control, treatment, level, step=0.0, shift=0.0, scale=1.0):
    """The z for "treatment's quantile is control's × scale + shift", one step of the definition a line."""
    users = (control.users, treatment.users)
    values = (control.values, (treatment.values - shift) / scale)
    pooled_values = np.concatenate(values)
    threshold = quantile(pooled_values, level, step)
    share = counted(pooled_values, threshold, step).mean()
    n = [per_user(ids, np.ones(len(ids))) for ids in users]
    s = [per_user(ids, counted(arm, threshold, step)) for ids, arm in zip(users, values, strict=True)]
    squares = np.array([((s[arm] - share * n[arm]) ** 2).sum() for arm in (0, 1)])
    k, events = np.array([len(arm) for arm in n]), np.array([arm.sum() for arm in n])
    separate = squares / events**2
    pooled = squares.sum() / ((k.sum() - 1) * (events.sum() / k.sum()) ** 2 * k)
    v = max(separate, pooled, key=sum)
    d = min(2 * np.sqrt(v.sum()), 0.9 * min(level, 1 - level))
    f = np.array([1 / (quantile(arm, level + d, step) - quantile(arm, level - d, step)) for arm in values])
    inflation = max(1, v @ f[::-1] ** 2 / (v.sum() * (events / events.sum() @ f) ** 2))
    return (s[0].sum() / events[0] - s[1].sum() / events[1]) / np.sqrt(inflation * v.sum())
