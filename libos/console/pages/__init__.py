"""The console's pages. Importing one of these modules adds its own."""

from libos.console.pages import forks, inbox, integrity, processes, search, timeline, whatif  # noqa: F401
