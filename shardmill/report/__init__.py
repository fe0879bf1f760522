"""What a build tells people: its summary, its funnel and its rejects."""
