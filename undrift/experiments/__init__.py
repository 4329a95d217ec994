"""Many runs at once: multiruns and sweeps."""
