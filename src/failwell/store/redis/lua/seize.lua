local fence = 'x:' .. A.step_key .. ':' .. A.attempt_number
local packed, fenced_by = open_run('t:' .. A.step_key, fence)
local token, outside = token_of(packed or tombstone(A.step_key)), A.take_from ~= cjson.null
local nonce, deaths = '', ''

if token and token.turn >= A.attempt_number then
  if token.turn > A.attempt_number or token.status == 'closed' then return verdict(false) end
  if token.status == 'returnable' and outside then return verdict(false) end
  if token.boot and token.holder ~= A.owner and token.holder ~= A.take_from then
    -- Of two live deliveries of one message, the first to finish wins.
    if token.status == 'ending' or outside then return verdict(false) end
  end
  nonce, deaths = token.nonce, token.deaths
end

set_token(A.step_key, packed, token, A.attempt_number, 'ending', A.owner, nonce, deaths)
if outside and A.fence then put(fence, A.owner, fenced_by) end
apply_write()
save_run(true)
return verdict(true, deaths)
