"""From what was read in the scheduler to a `Schedule`, in the terms of the model."""
