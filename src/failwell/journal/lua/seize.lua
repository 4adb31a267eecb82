local fence = 'x:' .. A.token .. ':' .. A.turn
local packed, fenced_by = open_run('t:' .. A.token, fence)
local token, outside = token_of(packed or tombstone(A.token)), A.take_from ~= cjson.null
local nonce, deaths = '', ''

if token and token.turn >= A.turn then
  if token.turn > A.turn or token.status == 'closed' then return verdict(false) end
  if token.status == 'returnable' and outside then return verdict(false) end
  if token.boot and token.holder ~= A.holder and token.holder ~= A.take_from then
    -- Of two live deliveries of one message, the first to finish wins.
    if token.status == 'ending' or outside then return verdict(false) end
  end
  nonce, deaths = token.nonce, token.deaths
end

set_token(A.token, packed, token, A.turn, 'ending', A.holder, nonce, deaths)
if outside and A.fence then put(fence, A.holder, fenced_by) end
apply_write()
save_run(true)
return verdict(true, deaths)
