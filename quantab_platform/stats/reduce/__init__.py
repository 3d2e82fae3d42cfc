"""The questions that methods ask of events, and their answers for arrays in memory."""
