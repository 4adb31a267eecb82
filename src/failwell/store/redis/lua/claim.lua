-- The request leaves out whatever is empty, false or 0. ARGV[3] is the row.
-- quick_claim.lua does the same for the commonest case.

local turn, nonce = A.attempt_number or 0, A.nonce or ''
local row = ('a:%s:%d'):format(A.step_key, turn % 20)
local packed, fenced, old_row, task = open_run('t:' .. A.step_key, 'x:' .. (A.sender or ''), row, 'task')
local token = token_of(packed or tombstone(A.step_key))
fenced = fenced or (A.sender and not packed and buried(ID, 'x:' .. A.sender))
local same = token and token.turn == turn and token

if same and same.holder == A.owner and same.status ~= 'waiting' then
  if same.boot and A.tags and tags_of_run() == '' then
    apply_write()
    save_run(false)
  end
  return verdict(same.boot, same.boot and same.deaths)
end
if fenced or (token and token.turn > turn) or (same and same.status == 'closed') then
  return verdict(false)
end
local deaths = same and same.deaths or ''
if same and same.boot and same.holder ~= A.take_from then
  if A.waiting then return verdict(true, deaths) end
  if not A.redeliverable or same.nonce ~= nonce then return verdict(false) end
  deaths = (deaths == '' and '' or deaths .. ' ') .. same.boot
end
-- A cancelled id must not wait for its ETA, so then it is recorded all the same.
if A.waiting and over('room') and not any_forbidden(A.ids or {}) then return verdict(true, deaths) end

local unplanned = not run.state and A.sender and not A.tags
set_token(A.step_key, packed, token, turn, A.waiting and 'waiting' or 'held', A.owner, nonce, deaths)
put(row, ARGV[3], old_row)
if A.task and not task then put('task', A.task) end
apply_write(not A.sender or A.sender:match('^[^:]*') == A.step_key)
save_run(true)
return verdict(true, deaths, unplanned)
