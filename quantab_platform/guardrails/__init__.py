"""Everything that decides a guardrail's state, and the gate that rests on it."""
