{-# OPTIONS --cubical --safe #-}
-- The Klein bottle: its normal form, and a decoder whose 2-cell makes it respect equality in the group.
module KleinBottle where

open import Prelude
open import Integers
open import Witnesses
open import Words

data Klein : Type where
  base : Klein
  a b : base ≡ base
  twist : b ∙ a ∙ sym b ≡ sym a

data Twisting : Relations Two where
  twisting : Twisting (go β ∷ go α ∷ back β ∷ []) (back α ∷ [])

-- (m , n) stands for aᵐbⁿ, and a letter multiplies it from the left.
wind : Letter Two → Int × Int → Int × Int
wind (go α) (m , n) = up m , n
wind (back α) (m , n) = down m , n
wind (go β) (m , n) = minus m , up n
wind (back β) (m , n) = minus m , down n

normal : Word Two → Int × Int
normal = foldr wind (pos 0 , pos 0)

normal-respects : ∀ {u v} → Equal Twisting u v → normal u ≡ normal v
normal-respects p = Action.alike wind undoes obeys p _
  where
  undoes : ∀ x s → wind x (wind (inverse x) s) ≡ s
  undoes (go α) (m , n) i = up-down m i , n
  undoes (back α) (m , n) i = down-up m i , n
  undoes (go β) (m , n) i = minus-minus m i , up-down n i
  undoes (back β) (m , n) i = minus-minus m i , down-up n i

  obeys : ∀ {u v} → Twisting u v → ∀ s → foldr wind s u ≡ foldr wind s v
  obeys twisting (m , n) i = minus-up-minus m i , up-down n i

-- The normal form is not constant: it tells the two orders apart.
βα≉αβ : ¬ Equal Twisting (go β ∷ go α ∷ []) (go α ∷ go β ∷ [])
βα≉αβ p = true≢false λ i → negative (fst (normal-respects p i))

loop : Letter Two → base ≡ base
loop (go α) = a
loop (back α) = sym a
loop (go β) = b
loop (back β) = sym b

open Decoder (loopsAt base) loop

decode-respects : ∀ {u v} → Equal Twisting u v → decode u ≡ decode v
decode-respects = respects retracts witness
  where
  there-and-back : (p : base ≡ base) → p ∙ sym p ∙ refl ≡ refl
  there-and-back p = cong (p ∙_) (∙-refl (sym p)) ∙ ∙-sym p

  retracts : ∀ x → decode (x ∷ inverse x ∷ []) ≡ refl
  retracts (go α) = there-and-back a
  retracts (back α) = there-and-back (sym a)
  retracts (go β) = there-and-back b
  retracts (back β) = there-and-back (sym b)

  witness : ∀ {u v} → Twisting u v → decode u ≡ decode v
  witness twisting = cong (λ p → b ∙ a ∙ p) (∙-refl (sym b)) ∙ twist ∙ sym (∙-refl (sym a))

-- Two different words that are equal in the group, so that the hypothesis has an inhabitant.
example : decode (go β ∷ go α ∷ []) ≡ decode (back α ∷ go β ∷ [])
example = decode-respects (chained (joined {u = go β ∷ go α ∷ []} same (turned (cancelled (back β))))
                                   (joined {v = go β ∷ []} (related twisting) same))
