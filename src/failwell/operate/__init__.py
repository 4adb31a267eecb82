"""What the command line and the dashboard share: listing, finding and acting in bulk."""
