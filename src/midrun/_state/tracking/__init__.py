"""What training changes besides what the state shows: attributes, structure and settings."""
