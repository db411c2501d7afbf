"""`paceline serve`: one HTTP front end, and a driver process for each data-parallel group."""
