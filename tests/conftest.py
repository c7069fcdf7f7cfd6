import gc

from hypothesis import settings

gc.set_threshold(100_000)  # as in support/startup

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
