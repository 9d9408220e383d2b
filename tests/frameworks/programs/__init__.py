"""Programs in each framework's own manner. They know nothing of Rankwise."""
