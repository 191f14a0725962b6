"""From a failure to its culprit, known faults, tried advice and reproducer; and from those to a message."""
