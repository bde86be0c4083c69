"""Static memory planning: finds each buffer's live range, and gives it an offset in one arena."""
