"""What happens to training crops on the device, a batch at a time."""
