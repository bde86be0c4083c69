"""Text generation: `Generator`, its settings, its cache and its compiled programs."""
