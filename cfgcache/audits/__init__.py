"""What `psnr=` has measured on this machine, and the steps that it chooses from that.

An audit is a call that ran twice, as stock and under a budget, so that the budget's true PSNR is known.
`import cfgcache` needs only torch, so the modules that use numpy are not imported here.
"""

from .record import Audit, Call, Record
from .store import AuditStore

__all__ = ["Audit", "AuditStore", "Call", "Record"]
