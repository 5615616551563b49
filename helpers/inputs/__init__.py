"""What users type, save and pass in: read as it was meant, or refused with the cause."""
