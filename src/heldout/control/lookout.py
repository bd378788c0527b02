from heldout.control.status import Lookout as Lookout
