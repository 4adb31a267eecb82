local row = row_name(A.token, A.turn)
local packed, fenced, old_row = open_run('t:' .. A.token, 'x:' .. A.sender, row)
local token = token_of(packed)
local same = token and token.turn == A.turn and token

if same and same.holder == A.holder and same.status ~= 'waiting' then
  return verdict(is_busy(same), same)
end
if fenced or (token and token.turn > A.turn) or (same and same.status == 'closed') then
  return verdict(false)
end
local deaths = same and same.deaths or ''
if same and is_busy(same) then
  if A.waiting then return verdict(true, same) end
  if not A.redeliverable or same.nonce ~= A.nonce then return verdict(false) end
  deaths = (deaths == '' and '' or deaths .. ' ') .. boot_of(same.holder)
end

local new = {
  turn = A.turn, status = A.waiting and 'waiting' or 'held',
  holder = A.holder, nonce = A.nonce, deaths = deaths,
}
set_token(A.token, token, new)
put(row, ARGV[3], old_row)
put_blobs()
if #A.tags > 0 and A.task ~= '' then call('HSETNX', KEY, 'task', A.task) end
apply_write(A.token)
save_run(true)
return verdict(true, new)
