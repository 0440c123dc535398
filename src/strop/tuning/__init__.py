"""Finding fast schedules by measurement, and keeping what was found."""
