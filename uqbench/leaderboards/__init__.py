"""Store records by leaderboard, rank them, and format the rankings."""
