"""What every layer uses: errors, records, versioned storage and limits."""
