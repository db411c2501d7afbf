"""One rank: its shard of the model, its slot tables, and the loop that runs plans on its device."""
