"""One file per op. Each defines what is judged, and what is then done."""
