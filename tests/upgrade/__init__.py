"""What the last release wrote must open whole, and its workers must get on with today's."""
