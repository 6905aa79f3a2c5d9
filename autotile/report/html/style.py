"""The colours and the style sheet. Every rule lies under one class, so that none reaches a notebook's own page."""

from __future__ import annotations

SCOPE = "autotile-report"

INK, MUTED, RULE, PAPER = "#1c2433", "#647084", "#e3e7ee", "#f5f7fa"
BLUE, RED, AMBER, GREY, BLUSH = "#2f6fde", "#d23b45", "#f0a030", "#aab3c2", "#fcebec"
SAND = "#e6dfcb"  # of temporaries
# Light enough to carry dark text. Red is kept for limits, and grey for what is reserved.
FILLS = (
    *("#8db8f7", "#f8c177", "#84d3b3", "#c5a9f0", "#f4a6c0", "#86d5e6", "#cfdc7e", "#d9b99b"),
    *("#f7e463", "#e79be8", "#7fcf6e", "#f79e80"),
)

_RULES = f"""
& {{font: 14px/1.4 system-ui, -apple-system, "Segoe UI", Roboto, "Liberation Sans", sans-serif; color: {INK};
  background: {PAPER}; padding: 18px 24px; max-width: 1440px; margin: 0 auto; box-sizing: border-box;
  overflow-wrap: anywhere; text-align: left}}
& h1 {{font-size: 24px; font-weight: 700; margin: 0 0 12px; color: inherit}}
& h2 {{font-size: 17px; font-weight: 700; margin: 18px 0 8px; color: inherit}}
& h3 {{font-size: 14px; font-weight: 700; margin: 0 0 8px; color: inherit}}
& small {{font-size: 13px; font-weight: 400; color: {MUTED}; margin-left: 10px}}
& p {{font-size: 12.5px; color: {MUTED}; margin: 8px 0 0}}
& .at-note {{font-size: 13.5px; color: {INK}}}
& a {{color: {BLUE}; text-decoration: none}}
& .at-row {{display: flex; flex-wrap: wrap; gap: 12px; margin-bottom: 12px}}
& .at-card {{flex: 1 1 330px; min-width: 0; background: #fff; border: 1px solid {RULE}; border-radius: 8px;
  padding: 12px 16px; overflow-x: auto}}
& .at-broad {{flex: 1.6 1 480px}}
& .at-figure {{flex: 1 1 170px; padding: 10px 16px; color: {MUTED}; font-size: 12.5px}}
& .at-figure b {{display: block; font-size: 23px; line-height: 1.3; color: {INK}}}
& table {{border-collapse: collapse; width: 100%; table-layout: auto; margin: 0; border: 0; font-size: 13px;
  color: inherit; font-variant-numeric: tabular-nums}}
& table tr, & table tbody tr:nth-child(n) {{background: none}}
& table th, & table td {{text-align: left; padding: 3px 10px 3px 0; border: 0; white-space: pre-line;
  overflow-wrap: normal; vertical-align: middle}}
& table th {{font-weight: 400; font-size: 12px; color: {MUTED}; border-bottom: 1px solid {RULE}}}
& table .at-right + :not(.at-right) {{padding-left: 14px}}
& table .at-right {{text-align: right; white-space: nowrap}}
& .at-loads td {{padding-top: 1px; padding-bottom: 1px; font-size: 12.5px}}
& .at-loads td:nth-child(2) {{width: 38%}}
& .at-bar {{display: flex; height: 11px; min-width: 80px; background: {PAPER}; border-radius: 2px; overflow: hidden}}
& .at-chip {{display: inline-block; padding: 1px 8px; margin: 1px 0; border-radius: 4px; background: #edf0f5}}
& .at-key {{display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 5px}}
& .at-binds {{color: {RED}; font-weight: 700}}
& details {{margin-bottom: 4px; font-size: 13px}}
& summary {{cursor: pointer; color: {BLUE}; display: list-item}}
& details[open] > summary {{margin-bottom: 8px}}
& svg {{display: block; width: 100%; min-width: 860px; height: auto; stroke-linejoin: round}}
& svg text {{pointer-events: none; white-space: pre}}
& svg .at-tip:hover path {{stroke: {INK} !important; stroke-width: 1.5 !important}}
"""
CSS = _RULES.replace("&", f".{SCOPE}")
