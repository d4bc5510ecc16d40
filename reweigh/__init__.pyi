from . import agents as agents
from . import envs as envs
from . import evaluation as evaluation
from . import integrations as integrations
from . import protocols as protocols
from . import studies as studies
from .agents import check_agent as check_agent
from .callbacks import Callback as Callback
from .callbacks import ProgressBar as ProgressBar
from .data.log import BanditLog as BanditLog
from .envs import BanditEnv as BanditEnv
from .io.ingest.read import read_log as read_log
from .io.stored.policy_file import load_policy as load_policy
from .online.collecting.run import collect as collect
from .online.serving.decider import Decider as Decider
from .online.serving.decider import Decision as Decision
from .pipeline.export import export_policy as export_policy
from .policy.policy import Policy as Policy

__version__: str
