"""Laws about a model that is served: cached, compiled, exported, saved, moved or split over processes."""
