"""Router losses for mixtures of experts."""

from jaxloss.moe.aux_loss import cal_aux_loss
from jaxloss.moe.expert_bias import update_expert_bias
from jaxloss.moe.losses import load_balancing_loss, router_losses, router_z_loss

__all__ = ["cal_aux_loss", "load_balancing_loss", "router_losses", "router_z_loss", "update_expert_bias"]
